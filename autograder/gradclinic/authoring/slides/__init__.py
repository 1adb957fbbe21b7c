"""Turns the decks in slides/ into reveal.js pages, and checks them."""
