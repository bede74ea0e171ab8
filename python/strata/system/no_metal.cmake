set(GGML_METAL OFF CACHE BOOL "ggml: use Metal" FORCE)
