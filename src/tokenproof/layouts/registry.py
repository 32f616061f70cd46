"""The layouts by name."""

from tokenproof.layouts import bare

LAYOUTS = {layout.name: layout for layout in (bare.LAYOUT,)}
