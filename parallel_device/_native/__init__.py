"""The compiled core: the eager path, the lazy graph, the tile interpreter, and the pools of threads and buffers."""
