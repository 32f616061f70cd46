"""From a record of any known shape to one `Conversation`, with every field accounted for."""
