"""Recipes turn input files into a folder with a manifest."""
