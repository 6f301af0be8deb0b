"""From a user's function, framework and weights to flat lists of steps. Nothing here knows of targets."""
