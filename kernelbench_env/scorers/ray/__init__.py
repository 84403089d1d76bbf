"""Scoring on a Ray cluster: judges and builders are actors, and the submission's path is the local scorer's."""
