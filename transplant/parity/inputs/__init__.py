"""Chooses the inputs on which a converted model is compared with the original."""
