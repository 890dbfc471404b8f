"""From a network to a program: path search, slicing, layout and buffers."""
