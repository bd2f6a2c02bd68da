#include "convert/supplied_template.h"

#include "chat/chat_template.h"
#include "model/family.h"

void supply_template(metadata *meta, const char *folder) {
    if (!folder || meta_find(meta, CHAT_TEMPLATE_KEY))
        return;
    arena mem = {0};
    const char *path = arena_printf(&mem, "%s/config.json", folder);
    json_t *config = path ? json_read_object(path, NULL) : NULL;
    const char *type = json_member_string(config, "model_type");
    const family *fam = type ? family_for_model_type(type, config, NULL) : NULL;
    if (fam && fam->chat_template)
        meta_set_string(meta, CHAT_TEMPLATE_KEY, fam->chat_template);
    json_decref(config);
    arena_free(&mem);
}
