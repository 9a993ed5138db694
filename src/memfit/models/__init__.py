"""Where models come from, and how they are built, loaded, adapted and quantized."""
