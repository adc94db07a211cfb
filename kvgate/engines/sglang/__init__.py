"""SGLang's backend classes as targets."""
