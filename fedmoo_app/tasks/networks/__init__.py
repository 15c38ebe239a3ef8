"""The built-in models, and how any torch model is built, called and made trainable."""
