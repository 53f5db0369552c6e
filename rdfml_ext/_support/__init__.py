"""Small tools that every layer may use: errors, seeds, files, ranks and devices."""
