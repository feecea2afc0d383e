"""The methods: their settings, state and maths."""
