"""What `adapt` makes of Lightning's objects, for `dt.Trainer`."""
