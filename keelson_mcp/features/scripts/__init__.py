"""Scripts: short Python programs with which an agent makes many calls and gets back one value."""
