"""What real sites disclose of their data, and how their schemas are compared and united."""
