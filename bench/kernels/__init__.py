"""PyPTO kernels as serving, vision and sparse code has them, beside NVIDIA Warp's CPU back end.

Each kernel stands with its spellings, its Warp peer, its NumPy script and its inputs. The engines are tuned
on the group `tuning`. The group `held_aside` shows whether the gains hold for other kernels.
"""
