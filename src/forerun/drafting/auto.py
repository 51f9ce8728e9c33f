from forerun.drafting.ngram_cache import NgramDrafts as AutoDrafts
