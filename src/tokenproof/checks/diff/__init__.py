"""`diff`: are two datasets the same, whatever their formats?"""
