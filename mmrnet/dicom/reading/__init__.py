"""From files to studies and series, and from their pixels to Hounsfield units."""
