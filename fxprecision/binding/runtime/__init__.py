"""What a bound model runs on each call. Dynamo traces it, so it must stay traceable."""
