"""Speed and accuracy figures. Run each module from the checkout: `python -m benchmarks.NAME`."""
