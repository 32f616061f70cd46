"""The layouts by name."""

from tokenproof.layouts import bare, datatrove, llmc, megatron

LAYOUTS = {
    layout.name: layout for layout in (bare.LAYOUT, megatron.LAYOUT, llmc.LAYOUT, datatrove.LAYOUT)
}
