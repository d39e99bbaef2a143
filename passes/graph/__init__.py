"""Reading, matching and editing graphs: the helpers of the passes."""
