"""Devices, sharded tables and coordination between hosts."""
