"""Notices at each call what has changed in a model since the last one."""
