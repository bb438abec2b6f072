"""From the URL of an image to its placeholders in a prompt."""
