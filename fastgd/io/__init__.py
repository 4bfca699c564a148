"""Saving and loading models. docs/saving.md describes the format.

`archive` is the file, `members` reads its arrays in bounded memory, and `reader` validates them. `schema` defines the
header, and selects the serializer for each kind of fitted state. `migrations` converts older formats, which every later
release must open.

`pytorch` is `to_torch`, which returns the module in `torch_module`. `torch_templates` maps queries to its buffers.
"""
