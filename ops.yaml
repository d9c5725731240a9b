library: opforge_ops
include:
- library/shared.yaml
- library/remainders.yaml
- library/gamma.yaml
- library/views.yaml
- library/nearest.yaml
- library/resizing.yaml
- library/interpolate.yaml
- library/sampling.yaml
- library/padding.yaml
- library/pooling.yaml
- library/losses.yaml
- library/indexed.yaml
- library/embeddings.yaml
- library/scatters.yaml
- library/subscripts.yaml
- library/statistics.yaml
