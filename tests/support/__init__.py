"""What the tests share: a bare client, the product in a scratch folder, and a scripted model."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
