USUAL_STUDENT = "timm:mobilenetv3_small_100.lamb_in1k"
