"""From pixels to the pyramid's levels: the backbones and the neck."""
