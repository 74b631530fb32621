"""What predict makes of the predictions: results, counts, pictures and labels."""
