"""`--model auto`: try a few candidates, and keep the one that forecasts kept-back rows best."""
