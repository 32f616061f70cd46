"""MLPerf's and tinygrad's BERT scripts, as `python -m tokenproof.compat.mlperf`."""
