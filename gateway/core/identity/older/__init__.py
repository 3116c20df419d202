"""The frozen reader of formats 1 to 3. It must never change: stored records were made by what it computes.

Their digests depended on the config, so it has its own copy of Oncegate 0.3.0's routing, presets and identity.
"""
