"""Grammar code that three stages share: compile builds grammars, decode matches them, and detokenize validates."""
