"""Recurrent steps and layers."""
