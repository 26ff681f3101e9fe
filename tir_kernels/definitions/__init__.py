"""What each kernel computes, tile by tile. No thread, memory or instruction is named here."""
