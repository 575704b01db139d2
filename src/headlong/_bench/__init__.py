"""`headlong bench`: Headlong beside each installed peer, with outputs checked before they are timed."""
