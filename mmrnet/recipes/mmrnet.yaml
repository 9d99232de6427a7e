# "CT-based deep learning model for the prediction of DNA mismatch repair deficient colorectal
# cancer: a diagnostic study". Every default is the paper's, or our choice where it is silent.
modality: ct
