"""The trainer, and the pieces that training loops share."""
