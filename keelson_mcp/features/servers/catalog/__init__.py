"""What each server offers, stored so that listing starts nothing."""
