"""Stereo pictures and video, in the forms that people store them."""
