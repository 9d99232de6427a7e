"""Which features are computed in which region, and the IBSI's permanent code for each."""

__all__ = ["FAMILIES", "IBSI_CODES", "REGIONS"]

FAMILIES = {
    "shape": {
        "volume": "RNU0",
        "surface_area": "C0JK",
        "surface_to_volume": "2PR5",
        "sphericity": "QCFX",
        "maximum_diameter": "L0JK",
        "major_axis": "TDIC",
        "minor_axis": "P9VJ",
        "least_axis": "7J51",
        "elongation": "Q3CK",
        "flatness": "N17B",
        "convex_hull_density": "R3ER",
    },
    "intensity": {
        "mean": "Q4LE",
        "variance": "ECT3",
        "skewness": "KE2A",
        "kurtosis": "IPH6",
        "median": "Y12H",
        "percentile_10": "QG58",
        "percentile_90": "8DWT",
        "interquartile_range": "SALO",
        "mean_absolute_deviation": "4FUA",
        "robust_mean_absolute_deviation": "1128",
        "median_absolute_deviation": "N72L",
    },
    "histogram": {"mode": "AMMC", "entropy": "TLU2", "uniformity": "BJ5W"},
    "glcm": {
        "joint_maximum": "GYBY",
        "joint_average": "60VM",
        "joint_variance": "UR99",
        "joint_entropy": "TU9B",
        "difference_average": "TF7R",
        "difference_variance": "D3YU",
        "difference_entropy": "NTRS",
        "sum_entropy": "P6QZ",
        "angular_second_moment": "8ZQL",
        "contrast": "ACUI",
        "inverse_difference": "IB1Z",
        "inverse_difference_moment": "WF0Z",
        "inverse_variance": "E8JP",
        "correlation": "NI2N",
        "autocorrelation": "QWB0",
        "cluster_tendency": "DG8W",
        "cluster_shade": "7NFM",
        "cluster_prominence": "AE86",
        "information_correlation_1": "R8DG",
        "information_correlation_2": "JN9H",
    },
    "glrlm": {
        "short_emphasis": "22OV",
        "long_emphasis": "W4KF",
        "low_grey_emphasis": "V3SW",
        "high_grey_emphasis": "G3QZ",
        "short_low_grey_emphasis": "HTZT",
        "short_high_grey_emphasis": "GD3A",
        "long_low_grey_emphasis": "IVPO",
        "long_high_grey_emphasis": "3KUM",
        "normalised_grey_non_uniformity": "OVBL",
        "normalised_length_non_uniformity": "IC23",
        "percentage": "9ZK5",
        "grey_variance": "8CE5",
        "length_variance": "SXLW",
        "entropy": "HJ9O",
    },
    "glszm": {
        "small_emphasis": "5QRC",
        "large_emphasis": "48P8",
        "low_grey_emphasis": "XMSY",
        "high_grey_emphasis": "5GN9",
        "small_low_grey_emphasis": "5RAI",
        "small_high_grey_emphasis": "HW1V",
        "large_low_grey_emphasis": "YH51",
        "large_high_grey_emphasis": "J17V",
        "normalised_grey_non_uniformity": "Y1RO",
        "normalised_size_non_uniformity": "VB3A",
        "percentage": "P30P",
        "grey_variance": "BYLV",
        "size_variance": "3NSA",
        "entropy": "GU8N",
    },
    "ngtdm": {
        "coarseness": "QCDE",
        "contrast": "65HE",
        "busyness": "NQ30",
        "complexity": "HDEZ",
        "strength": "1X9X",
    },
}
REGIONS = {
    "tumour": tuple(FAMILIES),
    "rim": ("intensity", "glcm"),
    "core": ("intensity", "glcm"),
    "core_gaussian": ("intensity",),
    "core_laplacian": ("intensity",),
}
# Every feature's name, in the order in which `radiomics` gives them.
IBSI_CODES = {
    f"{region}_{family}_{feature}": code
    for region, families in REGIONS.items()
    for family in families
    for feature, code in FAMILIES[family].items()
}
