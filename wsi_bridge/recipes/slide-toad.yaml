# "AI-based pathology predicts origins for cancers of unknown primary"
extends: slide-clam
head:
  architecture: toad
  hidden: [512, 512]
