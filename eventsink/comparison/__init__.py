"""This package compares what two sessions did, whatever their ids and times."""
