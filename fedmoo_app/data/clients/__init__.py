"""Which client holds which samples, and what each client costs."""
