"""Small tools that every layer may use: errors, settings, files, seeds, ranks and devices."""
