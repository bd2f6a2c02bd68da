#include "model/extent.h"

tensor_axis extent_one(extent_site at) {
    (void)at;
    return axis_of(1);
}

tensor_axis extent_width(extent_site at) {
    return axis_of(at.shape->width);
}

tensor_axis extent_two_widths(extent_site at) {
    return axis_of(2 * at.shape->width);
}

tensor_axis extent_vocabulary(extent_site at) {
    return axis_of(at.shape->vocabulary);
}

tensor_axis extent_context(extent_site at) {
    return axis_of(at.shape->context);
}

tensor_axis extent_token_types(extent_site at) {
    return axis_of(at.shape->token_types);
}

tensor_axis extent_head(extent_site at) {
    return axis_of(at.layer->head_size);
}

tensor_axis extent_queries(extent_site at) {
    return axis_of(at.layer->heads * at.layer->head_size);
}

tensor_axis extent_keys(extent_site at) {
    return axis_of(at.layer->kv_heads * at.layer->head_size);
}

tensor_axis extent_qkv(extent_site at) {
    return axis_of((at.layer->heads + 2 * at.layer->kv_heads) * at.layer->head_size);
}

tensor_axis extent_ffn(extent_site at) {
    return axis_of(at.layer->ffn_width);
}

tensor_axis extent_experts(extent_site at) {
    return axis_of(at.shape->experts);
}

tensor_axis extent_expert_ffn(extent_site at) {
    return axis_of(at.shape->expert_width);
}
