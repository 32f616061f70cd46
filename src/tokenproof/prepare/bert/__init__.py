"""The recipe that turns text into BERT pre-training samples, exactly as MLPerf does."""
