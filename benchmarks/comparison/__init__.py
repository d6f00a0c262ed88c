"""A comparison of segmentation models at equal parameters, data and tuning.

The protocol is that of Luzi, Gupta, Collins, Bradbury and Malof, "Transformers For Recognition In
Overhead Imagery: A Reality Check" (WACV 2023), which these modules call "the paper".
"""
