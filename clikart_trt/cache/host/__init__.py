"""Bookkeeping in NumPy: who holds which page. Nothing here touches a device."""
