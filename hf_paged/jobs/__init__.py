"""`hf-paged generate`: a file of prompts in, JSON Lines out, in a job that can be run again to go on."""
